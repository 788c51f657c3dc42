"""A bundle: a directory of ONNX graphs and embeddings, described by a manifest."""

import hashlib
import json
from dataclasses import dataclass
from pathlib import Path

from pydantic import BaseModel, ConfigDict, Field

from agent.errors import NarratorError
from agent.model.calibration import Calibration
from agent.model.presets import BUILD_VERSION
from agent.utils.hub import ModelReference

FORMAT_VERSION = 1

MANIFEST_FILE = "manifest.json"
IMAGE_GRAPH = "image.onnx"
FP16_IMAGE_GRAPH = "image-fp16.onnx"
HEAD_GRAPH = "head.onnx"
TEXT_GRAPH, TEXT_TOKENIZER_FILE = "text.onnx", "text-tokenizer.json"
SENTENCE_GRAPH, SENTENCE_TOKENIZER_FILE = "meaning.onnx", "meaning-tokenizer.json"
EMBEDDINGS_FILE, EMBEDDING_TEXTS_FILE = "rows.npy", "rows.json"
VOCABULARY_FILE = "vocabulary.json"
BACKGROUND_FILE = "background.npy"
"""SigLIP embeddings of the no-activity captions, followed by those of the default vocabulary's scenes."""
MEAN_IMAGE_FILE = "mean-photo.npy"
"""The mean embedding of a few unrelated photographs: the component that every image embedding shares."""
TRAINING_EMBEDDINGS_FILE = "footage.npy"
"""The global views of a fine-tuned bundle's training examples."""
RERANKER_DIRECTORY = "reranker"
"""An optional nested bundle, which has the image and text graphs of the reranker's SigLIP and nothing else."""

_REMEDY = "Copy the bundle again, or delete it and run `narrator export`."


class FileRecord(BaseModel):
    size: int
    sha256: str

    @classmethod
    def from_path(cls, path: Path) -> FileRecord:
        with path.open("rb") as file:
            return cls(size=path.stat().st_size, sha256=hashlib.file_digest(file, "sha256").hexdigest())


class Manifest(BaseModel):
    """The content of manifest.json. Aliases are the stored keys."""

    model_config = ConfigDict(validate_by_name=True, serialize_by_alias=True)

    format: int = FORMAT_VERSION
    build: int = BUILD_VERSION
    siglip: ModelReference
    backbone: ModelReference
    sentence_model: ModelReference = Field(validation_alias="meaning", serialization_alias="meaning")
    template: str
    image_size: int
    visual_dim: int = Field(validation_alias="visual_width", serialization_alias="visual_width")
    sentence_dim: int = Field(validation_alias="meaning_width", serialization_alias="meaning_width")
    """0 in a reranker's bundle, which uses neither `sentence_model` nor `backbone`."""
    calibration: Calibration = Calibration()
    own_vocabulary: bool = False
    """Whether the bundle's vocabulary.json replaces the default vocabulary."""
    cosines: dict[str, float] = {}
    """For each graph, the lowest cosine to PyTorch fp32 in the export's check."""
    files: dict[str, FileRecord] = {}

    @property
    def text_cache_key(self) -> str:
        """A digest of everything but the text that determines a narration's embedding."""
        inputs = json.dumps([self.build, self.siglip, self.sentence_model, self.template])
        return hashlib.sha256(inputs.encode()).hexdigest()[:16]


@dataclass(frozen=True)
class Bundle:
    directory: Path
    manifest: Manifest

    @classmethod
    def open(cls, directory: Path) -> Bundle:
        """Read the manifest and compare file sizes with it. Raises NarratorError for a missing or incomplete bundle."""
        try:
            fields = json.loads((directory / MANIFEST_FILE).read_bytes())
            if fields["format"] > FORMAT_VERSION:
                raise NarratorError(f"{directory} was made by a newer vlog-narrator. Upgrade this installation.")
            manifest = Manifest.model_validate(fields)
        except PermissionError:
            raise NarratorError(f"No permission to read {directory}. Make this user its owner.") from None
        except OSError as error:
            raise NarratorError(f"{directory} is not a bundle ({MANIFEST_FILE}: {error.strerror}). {_REMEDY}") from None
        except ValueError, KeyError, TypeError:
            raise NarratorError(f"{directory / MANIFEST_FILE} is damaged. {_REMEDY}") from None
        for name, record in manifest.files.items():
            path = directory / name
            if not path.is_file() or path.stat().st_size != record.size:
                raise NarratorError(f"{path} is missing or incomplete. {_REMEDY}")
        return cls(directory, manifest)

    def verify(self) -> None:
        """Raise NarratorError unless every file matches its SHA-256 checksum."""
        for name, record in self.manifest.files.items():
            if FileRecord.from_path(self.directory / name) != record:
                raise NarratorError(f"{self.directory / name} is damaged. {_REMEDY}")
