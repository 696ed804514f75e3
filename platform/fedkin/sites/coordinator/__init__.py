"""The analyst's side of real sites: the pool of sites, the negotiation, and the server."""
