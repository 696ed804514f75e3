"""What the results show: which method is best, and whether joining pays for each client."""
