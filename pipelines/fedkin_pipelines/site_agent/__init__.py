"""What runs at a real site: its policy, its answers to orders, and its own records and results."""
