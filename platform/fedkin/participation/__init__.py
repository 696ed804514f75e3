"""Who takes part in a round: sampling, the simulated clock, and the clients' devices."""
