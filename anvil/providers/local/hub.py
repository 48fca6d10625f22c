"""Downloads a file from Hugging Face, with progress and plain errors."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from pathlib import Path

from huggingface_hub import constants, errors, get_hf_file_metadata, hf_hub_download, hf_hub_url
from huggingface_hub.utils.tqdm import tqdm

from anvil.core.errors import ConfigError

QUIET_BELOW_BYTES = 10_000_000


def size_of(repo: str, file: str, revision: str) -> int:
    with _explained(f"{repo}/{file}"):  # Without a network this fails at once, where a download keeps trying.
        return get_hf_file_metadata(hf_hub_url(repo, file, revision=revision)).size or 0


def download(
    repo: str, file: str, revision: str, size: int, folder: Path, report: Callable[[str], None]
) -> Path:
    """Save the file under ``folder``, and leave no second copy in Hugging Face's own cache."""
    title, bar = f"Downloading {repo}/{file} ({size / 1e6:,.0f} MB)", None
    if size >= QUIET_BELOW_BYTES:
        report(title)
        bar = _by_tenths(size, lambda percent: report(f"{title}: {percent}%"))
    with _explained(f"{repo}/{file}"):
        return Path(hf_hub_download(repo, file, revision=revision, local_dir=folder, tqdm_class=bar))


@contextlib.contextmanager
def _explained(name: str) -> Iterator[None]:
    try:
        yield
        return
    except errors.GatedRepoError:
        cause = "it is gated. Accept its terms there, and set HF_TOKEN."
    except (errors.RepositoryNotFoundError, errors.RemoteEntryNotFoundError):
        cause = (
            f"no such file, or it is private and needs HF_TOKEN. For a file on this machine, write ./{name}"
        )
    except errors.HfHubHTTPError as error:
        cause = f"HTTP {error.response.status_code} {error.response.reason_phrase}"
    except Exception as error:  # The library lets through those of its HTTP client and of Rust code.
        cause = f"{type(error).__name__}: {error}"
    raise ConfigError(f"Cannot download {name} from {constants.ENDPOINT}: {cause}") from None


def _by_tenths(size: int, reached: Callable[[int], None]) -> type[tqdm]:
    class Bar(tqdm):
        done = tenths = 0

        def update(self, n: float | None = 1) -> None:
            self.done += int(n or 0)
            if (tenths := min(10 * self.done // size, 10)) > self.tenths:
                self.tenths = tenths
                reached(10 * tenths)

        def update_transfer(self, _: object) -> None:
            """Given these two methods, a Xet download counts on one bar and not on two."""

        def set_transfer_postfix_str(self, *_: object, **__: object) -> None:
            pass

    return Bar
