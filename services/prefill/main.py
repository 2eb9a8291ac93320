"""`kvrelay prefill`: a worker that never samples. Its one job is in kvrelay.shared.worker.prefill."""

from kvrelay.services.prefill.settings import PrefillSettings
from kvrelay.shared.role import Role
from kvrelay.shared.worker.serve import run_worker


def main(settings: PrefillSettings) -> None:
    run_worker(Role.PREFILL, settings)
