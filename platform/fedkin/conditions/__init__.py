"""Privacy, faulty clients, robust rules, compression and time. They act between a method and its clients."""
