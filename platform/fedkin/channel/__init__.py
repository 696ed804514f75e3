"""What passes between the server and the hosts of the clients, and the account of it."""
