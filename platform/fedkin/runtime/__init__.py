"""What runs a method: the server's loop, and the hosts of the clients."""
