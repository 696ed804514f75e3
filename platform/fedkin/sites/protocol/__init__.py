"""What the analyst and the sites both speak: the wire's format, the agreement on the data, and masked sums."""
