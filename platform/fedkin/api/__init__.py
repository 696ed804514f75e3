"""What a method sees."""
