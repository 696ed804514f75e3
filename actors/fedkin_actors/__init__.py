"""fedkin on Ray: the client and server actors, their placement, and the Ray that they run on."""

__all__: list[str] = []
