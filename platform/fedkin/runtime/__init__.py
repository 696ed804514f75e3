"""What runs a method: the server's loop, the hosts of the clients, and the dry run."""
