"""What a method works with: `Federation` on the server, and `Client` at each client."""
