"""Runs experiments elsewhere or later: as Ray jobs, or on schedules. Also checks cluster files."""
