"""Sites are added, removed and renewed, and nobody else's keys change."""

import json
import shutil
from datetime import timedelta
from pathlib import Path

import pytest

pytest.importorskip("nvflare")

from fedkin_pipelines.network import certificates, kits, provision, refusals
from fedkin_pipelines.network.signing import Signer
from fedkin_pipelines.site_agent import policy
from helpers import ROOT, fedkin

OURS = Path("ours")


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    folder = tmp_path_factory.mktemp("original")
    provision.init(folder, "localhost", ["north", "south"])
    return folder


@pytest.fixture(autouse=True)
def ours(original, scratch):
    shutil.copytree(original, OURS)


def contents(folder=OURS):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def changed_since(before):
    after = contents()
    return {name for name in before.keys() | after.keys() if before.get(name) != after.get(name)}


def sites(*arguments):
    ended = fedkin("sites", *arguments)
    assert ended.status == 0, ended.err
    return [line.split("\t")[1] for line in ended.out.splitlines()]


def refusal(*arguments):
    before = contents()
    ended = fedkin("sites", *arguments)
    assert ended.status == 2 and not changed_since(before)
    return " ".join(ended.err.split())


def certificate(name, role="site"):
    return certificates.read(kits.read(OURS / name, role).certificate_file)


def is_refused(certificate):
    name = certificate.subject.rfc4514_string().rpartition("CN=")[2]
    return refusals.refuses(refusals.read(OURS / "server"), name, certificate.serial_number)


def test_only_the_signing_folder_has_the_signing_key_and_the_root_outlives_all():
    key = (OURS / "signing/signing.key").read_bytes()
    assert [name for name, content in contents().items() if key in content] == ["signing/signing.key"]
    assert {path.stat().st_mode & 0o077 for path in [*OURS.glob("*/"), *OURS.rglob("*.key")]} == {0}
    assert "secret" not in json.loads((OURS / "north/kit.json").read_text())
    root = certificates.read(OURS / "north/startup/rootCA.pem")
    assert root.not_valid_after_utc > certificate("north").not_valid_after_utc + timedelta(days=3650)


def test_adding_changes_only_the_analysts_list():
    shutil.move(OURS / "signing", "safe")
    assert "--signing" in refusal("add", OURS, "east")
    before = contents()
    assert sites("add", OURS, "east", "--signing", "safe") == ["ours/east", "ours/admin"]
    changed = {name for name in changed_since(before) if not name.startswith("east/")}
    assert changed == {"admin/kit.json", "consortium.json"}
    assert list(kits.read(OURS / "admin", "admin").sites) == ["north", "south", "east"]
    assert (OURS / "east/policy.yaml").read_text() == policy.template()
    certificate("east").verify_directly_issued_by(certificates.read(OURS / "server/startup/rootCA.pem"))


def test_renewing_changes_only_keys():
    for name in ("policy.yaml", "budget.json", "audit.jsonl", "site.key", "studies/a.json", "results/b/c"):
        (OURS / "north" / name).parent.mkdir(parents=True, exist_ok=True)
        (OURS / "north" / name).write_text(name)
    before = contents()
    old = certificate("north")
    sites("renew", OURS, "--all")
    keys = {f"{name}/startup/client.{kind}" for name in ("north", "south", "admin") for kind in ("key", "crt")}
    servers = {"server/startup/server.key", "server/startup/server.crt", "server/refused.json"}
    assert changed_since(before) == keys | servers
    assert not is_refused(old)


def test_a_renewal_for_a_folder_that_was_handed_over_brings_no_policy():
    shutil.move(OURS / "north", "hospital")
    old = certificates.read(Path("hospital/startup/client.crt"))
    assert sites("renew", OURS, "north", "--refuse-old") == ["ours/north", "ours/server"]
    assert {path.name for path in (OURS / "north").iterdir()} == {"kit.json", "startup"}
    assert is_refused(old) and not is_refused(certificate("north"))


def test_a_removed_sites_keys_stay_refused_when_its_name_returns():
    old = certificate("north")
    shutil.move(OURS / "signing", "safe")
    assert sites("remove", OURS, "north") == ["ours/server", "ours/admin"]
    assert is_refused(old) and not is_refused(certificate("south"))
    assert list(kits.read(OURS / "admin", "admin").sites) == ["south"]

    shutil.rmtree(OURS / "server")
    (OURS / "north/policy.yaml").write_text("min_rows: 99")
    sites("add", OURS, "north", "--signing", "safe")
    assert is_refused(old) and not is_refused(certificate("north"))
    assert (OURS / "north/policy.yaml").read_text() == "min_rows: 99"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("add", OURS, "North"), "is taken"),
        (("add", OURS, "signing"), "is taken"),
        (("add", OURS, "../up"), "cannot be '../up'"),
        (("add", "elsewhere", "east"), "has no consortium.json"),
        (("remove", OURS, "server"), "not one of 'north', 'south'"),
        (("renew", OURS, "north", "east"), "'east' is not one of"),
        (("renew", OURS), "--all"),
        (("renew", OURS, "server", "--refuse-old"), "`fedkin sites init` again"),
    ],
)
def test_bad_input_changes_nothing(arguments, message):
    assert message in refusal(*arguments)


def test_keys_are_not_mixed_up():
    Signer.create(Path("foreign"))
    assert "another consortium" in refusal("renew", OURS, "north", "--signing", "foreign")
    shutil.copy(OURS / "south/kit.json", OURS / "north")
    assert "another party" in refusal("renew", OURS, "north")


def test_no_certificate_outlives_the_root(monkeypatch):
    end = certificates.read(OURS / "signing/rootCA.pem").not_valid_after_utc
    monkeypatch.setattr(certificates, "now", lambda: end - timedelta(days=100))
    assert "root certificate ends" in refusal("renew", OURS, "north")


def test_a_consortium_of_format_1_can_remove_but_not_add_or_renew():
    shutil.rmtree(OURS / "signing")
    (OURS / "consortium.json").unlink()
    sample = json.loads((ROOT / "tests/formats/2/sites/north/kit.json").read_text())
    for path in OURS.glob("*/kit.json"):
        path.write_text(json.dumps(sample | json.loads(path.read_text()) | {"format": 1}))
    assert "did not keep that key" in refusal("add", OURS, "east")
    sites("remove", OURS, "north")
    assert is_refused(certificate("north"))
    assert "did not keep that key" in refusal("renew", OURS, "south")
