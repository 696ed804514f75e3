"""What runs at a real site: its policy, its replies to orders, and its records and results."""
