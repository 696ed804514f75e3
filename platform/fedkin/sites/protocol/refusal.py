"""The error with which either end turns a message down.

It stands apart from `wire`, so that a report can read sites' sums without importing torch.
"""

from fedkin.core.errors import RunError


class SiteRefusal(RunError):
    """The reason why a message is not taken.

    This is the only error whose text leaves a site, so it never quotes the site's data.
    """
