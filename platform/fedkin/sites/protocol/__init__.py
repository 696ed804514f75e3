"""What the analyst and the sites both speak: the wire, the agreement, and masked sums."""
