"""Replies that the analyst keeps, so that a study can be resumed while a site is away."""

from collections.abc import Sequence
from pathlib import Path

from fedkin.sites.coordinator.site_pool import SitePool
from fedkin.sites.protocol import wire
from fedkin.sites.protocol.messages import SiteReply, decode_reply
from fedkin.storage import files


class StoredReplies:
    """Asks the sites that are there, and takes from `folder` what the others have said before."""

    def __init__(self, sites: SitePool, folder: Path) -> None:
        self.folder = folder
        self._sites = sites

    def available(self, order: bytes, names: Sequence[str]) -> dict[str, SiteReply]:
        """Return the replies that can be had now. A site's refusal or error is raised."""
        orders = dict.fromkeys(self._sites.present(names), order)
        fresh = self._sites.exchange(orders, self._sites.setup_deadline)
        replies = {}
        for site in names:
            path = self.path(order, site)
            if site in fresh:
                replies[site] = decode_reply(site, order, fresh[site])
                files.write(path, fresh[site])
            elif path.exists():
                replies[site] = decode_reply(site, order, path.read_bytes())
        return replies

    def of_all(self, order: bytes, names: Sequence[str], why: str) -> dict[str, SiteReply]:
        """Return every site's reply, and wait for those that are away and have none stored."""
        replies = self.available(order, names)
        for missing in self._sites.waiting_for(lambda: set(names) - replies.keys(), why):
            self._sites.ping_absent(names)
            replies.update(self.available(order, sorted(missing)))
        return {site: replies[site] for site in names}

    def path(self, order: bytes, site: str | None = None) -> Path:
        """Return the file of one site's reply to an order, or of the total over all sites."""
        return self.folder / wire.name_of(site, wire.id_of(order))
