"""A git revision, written into a folder of its own. The user's repository is only read."""

import os
import subprocess
from dataclasses import dataclass
from pathlib import Path

from pytest_gpubudget.model.errors import SettingError

_SUBMODULE_MODE = "160000"


@dataclass(frozen=True)
class Revision:
    ref: str
    commit: str
    #: The top of the user's work tree.
    top: Path

    @property
    def label(self) -> str:
        return self.ref if self.commit.startswith(self.ref) else f"{self.ref} ({self.commit[:7]})"


def resolve(ref: str, inside: Path) -> Revision:
    try:
        top = Path(git(inside, "rev-parse", "--show-toplevel").rstrip("\n")).resolve()
    except SettingError as error:
        raise SettingError(f"{inside} is not in a git work tree: {error}") from None
    commit = _commit(top, ref)
    if commit is not None:
        return Revision(ref, commit, top)
    message = f"unknown git revision {ref!r}"
    if _commit(top, f"origin/{ref}"):
        message += f"; did you mean origin/{ref}?"
    elif git(top, "rev-parse", "--is-shallow-repository").strip() == "true":
        message += (
            ". This is a shallow clone, which may lack it: run `git fetch --unshallow` and fetch "
            "the branch, or give actions/checkout `fetch-depth: 0`"
        )
    raise SettingError(message)


def head(inside: Path) -> str | None:
    """The commit that is checked out, if this is a repository."""
    return _commit(inside, "HEAD")


def check_out(top: Path, commit: str, folder: Path) -> None:
    """Through an index of its own, so the user's index, stash and list of work trees stay."""
    folder.mkdir(parents=True, exist_ok=True)
    index = folder / ".gpubudget-index"
    settings = ("-c", "core.splitIndex=false", "-c", "core.sparseCheckout=false")
    git(top, *settings, "read-tree", commit, index=index)
    git(top, *settings, f"--work-tree={folder}", "checkout-index", "--all", index=index)
    index.unlink()
    for entry in git(top, "ls-tree", "-rz", commit).split("\0"):
        if entry.startswith(_SUBMODULE_MODE):
            facts, _, name = entry.partition("\t")
            if (top / name / ".git").exists():
                check_out(top / name, facts.split()[2], folder / name)


def ignored_paths(top: Path) -> list[str]:
    """What git ignores in the work tree, such as environments and build products."""
    listed = git(
        top, "ls-files", "-z", "--others", "--ignored", "--exclude-standard", "--directory"
    )
    return [str(top / name) for name in listed.split("\0") if name]


def _commit(top: Path, ref: str) -> str | None:
    try:
        return git(top, "rev-parse", "--verify", "--end-of-options", f"{ref}^{{commit}}").strip()
    except SettingError:
        return None


def git(directory: Path, *args: str, index: Path | None = None) -> str:
    environ = os.environ | ({"GIT_INDEX_FILE": str(index)} if index else {})
    try:
        done = subprocess.run(
            ["git", *args],
            cwd=directory,
            env=environ,
            stdin=subprocess.DEVNULL,
            capture_output=True,
        )
    except (OSError, ValueError) as error:
        raise SettingError(f"git cannot be run: {error}") from None
    if done.returncode:
        raise SettingError(done.stderr.decode(errors="replace").strip())
    return os.fsdecode(done.stdout)
