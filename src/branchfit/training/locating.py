"""A run's folder, which follows from its settings and from the content of what they name."""

from branchfit.core.planning.setup import Setup
from branchfit.core.self_training.teacher import Teacher
from branchfit.run.folder import RunFolder
from branchfit.store.encoder import find_encoder
from branchfit.store.named import find_named


def find_folder(setup: Setup) -> RunFolder:
    """Refuses one that belongs to another run."""
    settings = setup.context.settings
    fingerprints = {f"data.{role}": value for role, value in setup.inputs.fingerprints.items()}
    reading = []
    if setup.pretrained:
        fingerprints["pretrained"] = setup.pretrained.fingerprint
        reading.append(setup.pretrained.folder)
    if settings.tokenizer.path:
        lender = find_encoder(settings.tokenizer.path)
        fingerprints["tokenizer.path"] = lender.tokenizer.fingerprint
        reading.append(lender.folder)
    if settings.self_training_rounds and settings.self_training.teacher:
        teacher = Teacher(settings.self_training.teacher)
        fingerprints["self_training.teacher"] = teacher.fingerprint
        reading.append(teacher.encoder.folder)
    if settings.imitation.teacher:
        imitated = find_named(settings.imitation.teacher, setup.context.cache)
        fingerprints["imitation.teacher"] = imitated.fingerprint
        reading.append(imitated.folder)
    folder = RunFolder(settings, fingerprints)
    folder.refuse_if_taken(reading)
    return folder
