"""What is learned: the loss, and the measures of a prediction."""
