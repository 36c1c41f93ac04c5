"""Uploads a written model to the Hugging Face hub, into a private repository unless the user asks for a public one."""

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
        """Refuse a bad name, a missing login, and a repository that cannot take the model. Nothing is created."""
        with blame(f"--push-to-hub {name}"):
            with as_user_error("that is no name for a repository", ValueError):
                validate_repo_id(name)
            if get_token() is None:
                raise UserError(f"you are not logged in to the hub. {_LOG_IN}")
            with _asking_the_hub():
                user = HfApi().whoami()["name"]
            repository = cls(name if "/" in name else f"{user}/{name}", public)
            if repository._existing():
                with _asking_the_hub():
                    HfApi().auth_check(repository.name, write=True)
        return repository

    def create(self) -> None:
        """Create the repository if it is new. Only this shows whether the user may."""
        with blame(f"--push-to-hub {self.name}"), _asking_the_hub():
            HfApi().create_repo(self.name, private=not self.public, exist_ok=True)

    def upload(self, folder: Path, message: str) -> None:
        """Upload the folder, in place of any model that the repository holds."""
        with blame(f"The model is in {folder}, but was not uploaded"):
            existing = self._existing()  # again, since writing a large model takes long
        held = [file.rfilename for file in existing.siblings or ()] if existing else []
        stale = [name for name in held if _MODEL_FILE.fullmatch(name) and not (folder / name).exists()]
        try:
            with _asking_the_hub():
                HfApi().upload_folder(
                    repo_id=self.name, folder_path=folder, commit_message=message, delete_patterns=stale or None
                )
        except UserError as error:
            raise UserError(
                f"The upload to {self.name} failed: {error}\n"
                f"The model is whole in {folder}. To try again, run: {self._upload_command(folder, stale)}"
            ) from None
        if stale:
            log.info(f"The earlier model's {', '.join(stale)} are now only in the repository's history.")
        log.info(f"Uploaded to {HfApi().endpoint}/{self.name}, which is {'public' if self.public else 'private'}.")

    def _existing(self) -> ModelInfo | None:
        """Return what the hub knows of the repository. Refuse one that is not as public as the user asked."""
        with _asking_the_hub():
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

    def _upload_command(self, folder: Path, stale: list[str]) -> str:
        words = ["hf", "upload", self.name, str(folder), "."]
        if not self.public:
            words.append("--private")
        for name in stale:
            words += ["--delete", name]
        return shlex.join(words)


@contextmanager
def _asking_the_hub() -> Iterator[None]:
    """Put a failed request into words."""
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
