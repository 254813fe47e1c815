"""Identifies the teacher's file and downloads it, without importing torch."""

from pathlib import Path

from dbdn_cli.models.catalog import Model, load_catalog, locate_external_file
from dbdn_cli.models.downloads import RemoteModel
from dbdn_cli.models.external import EXTERNAL_MODELS
from dbdn_cli.utils.cache import compute_sha256
from dbdn_cli.utils.errors import DbdnError, ModelError, Parameter, UsageError
from dbdn_cli.utils.formatting import escape_unprintable
from dbdn_cli.utils.progress import Reporter
from dbdn_train.recipe import TeacherFile


def _locate_download(teacher: TeacherFile) -> RemoteModel:
    """A stored run may record a named model by its URL or file name, so compare checksums."""
    for name, model in EXTERNAL_MODELS.items():
        is_other_url = teacher.is_remote and teacher.model != model.url
        if model.sha256 == teacher.sha256 and not is_other_url:
            return locate_external_file(name)
    return RemoteModel(teacher.model or "", teacher.size, teacher.sha256)


def get_download_path(teacher: TeacherFile) -> Path:
    return _locate_download(teacher).cache_path


def resolve_teacher(teacher: TeacherFile, scale: int) -> tuple[TeacherFile, Path | None]:
    """Return the identity that a run records, and the file's path unless it is a download."""
    assert teacher.model
    if teacher.is_remote:
        if not (teacher.size and teacher.sha256):
            raise UsageError(
                f"Teacher {teacher.model}: a URL needs `teacher.size` and `teacher.sha256` in "
                "the recipe."
            )
        return teacher, None
    path: Path | None = None
    if model := EXTERNAL_MODELS.get(teacher.model):
        identity = TeacherFile(teacher.model, model.size, model.sha256)
    else:
        path = Path(teacher.model)
        if teacher.model in load_catalog() or path.is_dir():
            path = Model(teacher.model).get_nearest_weights(scale).path
        elif not path.is_file():
            raise ModelError(f"Teacher {path}: no such file or model.")
        name = escape_unprintable(path.name)
        identity = TeacherFile(name, path.stat().st_size, compute_sha256(path))
    if teacher.size not in (None, identity.size) or teacher.sha256 not in (None, identity.sha256):
        raise ModelError(
            f"Teacher {teacher.model}: differs from `teacher.size` or `teacher.sha256`."
        )
    return identity, path


def download_teacher(teacher: TeacherFile, path: Path, reporter: Reporter) -> None:
    """Fetch `teacher`, unless `path` is a local file or a valid cache entry."""
    remote = _locate_download(teacher)
    if path != remote.cache_path:
        return
    try:
        remote.download(reporter)
    except ModelError as error:
        raise DbdnError(
            t"{error}\nIf you have that file, pass its path with {Parameter('teacher')}."
        ) from error
