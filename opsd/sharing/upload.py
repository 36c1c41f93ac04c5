"""Upload of a written model to the Hugging Face hub. The repository is private unless the user asks otherwise."""

import logging
import re
import shlex
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from huggingface_hub import HfApi, ModelInfo, get_token
from huggingface_hub.errors import HfHubHTTPError, RepositoryNotFoundError
from huggingface_hub.utils import validate_repo_id

from opsd.config import hide_url_credentials
from opsd.errors import UserError, as_user_error, blame, first_line

log = logging.getLogger(__name__)

# The files that transformers and PEFT load. One that an earlier upload left would be read in place of a new one.
_MODEL_FILE = re.compile(
    r"(adapter_|pytorch_)?model(-\d+-of-\d+)?\.(safetensors|bin)(\.index\.json)?"
    r"|(adapter_|generation_|processor_|preprocessor_|video_preprocessor_|tokenizer_)?config\.json"
    r"|(opsd_base|opsd_quantization|tokenizer|special_tokens_map|added_tokens|vocab|tekken)\.json"
    r"|chat_template\.(json|jinja)|merges\.txt|tokenizer\.model"
)
_LOG_IN = "Log in with `hf auth login`, or set HF_TOKEN, with a token that may write."


@dataclass(frozen=True)
class HubRepository:
    """A model's repository on the hub, which need not exist yet."""

    name: str  # with its owner
    public: bool

    @classmethod
    def checked(cls, name: str, public: bool) -> Self:
        """Return the repository `name`, with the user as its owner if it names none. Nothing is created.

        Raise a `UserError` if the name is invalid, if the user is not logged in, or if the repository exists and is not
        writable or not of the requested visibility.
        """
        with blame(f"--push-to-hub {name}"):
            with as_user_error("that is no name for a repository", ValueError):
                validate_repo_id(name)
            if get_token() is None:
                raise UserError(f"you are not logged in to the hub. {_LOG_IN}")
            with _explaining_hub_errors():
                user = HfApi().whoami()["name"]
            repository = cls(name if "/" in name else f"{user}/{name}", public)
            if repository._fetch_info():
                with _explaining_hub_errors():
                    HfApi().auth_check(repository.name, write=True)
        return repository

    def create(self) -> None:
        """Create the repository unless it exists. Only this call shows whether the user is allowed to create it."""
        with blame(f"--push-to-hub {self.name}"), _explaining_hub_errors():
            HfApi().create_repo(self.name, private=not self.public, exist_ok=True)

    def upload(self, folder: Path, message: str) -> None:
        """Upload `folder` with the commit `message`, and delete whatever files of an earlier model would remain."""
        with blame(f"The model is in {folder}, but was not uploaded"):
            existing = self._fetch_info()  # again, since writing a large model takes long
        remote_files = []
        if existing and existing.siblings:
            remote_files = [file.rfilename for file in existing.siblings]
        stale_files = [name for name in remote_files if _MODEL_FILE.fullmatch(name) and not (folder / name).exists()]
        try:
            with _explaining_hub_errors():
                HfApi().upload_folder(
                    repo_id=self.name, folder_path=folder, commit_message=message, delete_patterns=stale_files or None
                )
        except UserError as error:
            raise UserError(
                f"The upload to {self.name} failed: {error}\n"
                f"The model is whole in {folder}. To try again, run: {self._upload_command(folder, stale_files)}"
            ) from None
        if stale_files:
            log.info(f"The earlier model's {', '.join(stale_files)} are now only in the repository's history.")
        visibility = "public" if self.public else "private"
        log.info(f"Uploaded to {HfApi().endpoint}/{self.name}, which is {visibility}.")

    def _fetch_info(self) -> ModelInfo | None:
        """Return the hub's record of the repository, or None if it does not exist.

        Raise a `UserError` if it is public and the user asked for a private one, or the reverse.
        """
        with _explaining_hub_errors():
            try:
                existing = HfApi().model_info(self.name)
            except RepositoryNotFoundError:
                return None
        if not existing.private and not self.public:
            raise UserError(f"{self.name} exists and is public. Add --public to upload to it, or choose another name.")
        if existing.private and self.public:
            raise UserError(
                f"{self.name} exists and is private, and making it public would show its whole history. Do that in "
                "its settings on the hub, or leave out --public."
            )
        return existing

    def _upload_command(self, folder: Path, stale_files: list[str]) -> str:
        """Return the shell command with which the user can repeat a failed upload."""
        words = ["hf", "upload", self.name, str(folder), "."]
        if not self.public:
            words.append("--private")
        for name in stale_files:
            words += ["--delete", name]
        return shlex.join(words)


@contextmanager
def _explaining_hub_errors() -> Iterator[None]:
    """Turn a failed request to the hub inside the block into a `UserError` that says what to do."""
    try:
        yield
    except HfHubHTTPError as error:
        status = error.response.status_code
        reason = (error.server_message or error.response.reason_phrase).strip().rstrip(".")
        if status == 401:
            raise UserError(f"the hub does not accept your token. {_LOG_IN}") from None
        advice = " Check the owner's name, and that your token may write there." if status == 403 else ""
        raise UserError(f"the hub answers {status}: {reason}.{advice}") from None
    except Exception as error:  # the HTTP client, the Xet client and offline mode share no kind of error
        raise UserError(f"the hub cannot be asked: {hide_url_credentials(first_line(error))}") from None
