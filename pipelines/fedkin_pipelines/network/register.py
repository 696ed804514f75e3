"""The coordinator's record of who belongs to a consortium. It holds nothing secret."""

from dataclasses import asdict, dataclass, field
from pathlib import Path

from fedkin.core.errors import InputError
from fedkin.storage import files, formats
from fedkin_pipelines.network import kits, refusals
from fedkin_pipelines.network.kits import Kit

FILE = "consortium.json"


@dataclass
class Register:
    """All that is needed to write any party's kit again, apart from the signing key.

    Attributes:
        folder: The folder of `fedkin sites init`, which has a subfolder for each party.
        server: The server's address, as host:port.
        sites: The sites' names.
        root: The fingerprint of the signing key, or None if that key was not kept.
        refused: The certificates that the server no longer accepts.
    """

    folder: Path
    server: str
    sites: list[str]
    root: str | None = None
    refused: refusals.Refusals = field(default_factory=dict)

    @classmethod
    def read(cls, folder: Path) -> "Register":
        """Return the register in a folder. Without one, the kits there say who belongs.

        Raises:
            InputError: If it is damaged, or the folder is not a consortium's.
        """
        path = folder / FILE
        if path.exists():
            content = files.read_versioned(path, formats.KIT, "server", "sites", "root", "refused")
            refused = refusals.checked(content["refused"], path)
            return cls(folder, content["server"], content["sites"], content["root"], refused)
        if not (folder / "admin" / kits.KIT).is_file():
            raise InputError(
                f"{folder} is not the folder of `fedkin sites init`: it has no {FILE}."
            )
        analyst = kits.read(folder / "admin", "admin")
        refused = refusals.read(folder / "server")
        return cls(folder, analyst.server, list(analyst.sites), refused=refused)

    def write(self) -> None:
        """Write the register into its folder."""
        content = asdict(self)
        del content["folder"]
        files.write_versioned(self.folder / FILE, formats.KIT, content)

    def kits(self) -> dict[str, Kit]:
        """Return the kits of the server, the analyst and each site, by their names."""
        flare_names = {name: kits.flare_name(name) for name in self.sites}
        parties = [
            Kit(self.folder / "server", "server", "server", self.server),
            Kit(self.folder / "admin", "admin", "admin", self.server, flare_names),
            *(Kit(self.folder / name, "site", name, self.server) for name in self.sites),
        ]
        return {kit.name: kit for kit in parties}
