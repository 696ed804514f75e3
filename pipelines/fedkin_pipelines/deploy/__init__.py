"""Running elsewhere or later: jobs, schedules, and the check of a cluster file."""
