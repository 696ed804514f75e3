"""The errors with which either end turns a message down.

They stand apart from `wire`, so that a report can read sites' sums without importing torch.
"""

from fedkin.core.errors import RunError


class SiteRefusal(RunError):
    """The reason why a message is not taken.

    This is the only error whose text leaves a site, so it never quotes the site's data.
    """


class Declined(SiteRefusal):
    """A site's own rules forbid a study. The other sites may go on without it.

    A plain `SiteRefusal` ends the study instead, since the analyst can correct its cause.
    """


class MethodFailed(SiteRefusal):
    """A method's code has failed at a site. The cause may quote rows, so only the site logs it."""
