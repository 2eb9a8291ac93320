"""Settings of `kvrelay status`."""

from dataclasses import dataclass

from kvrelay.client.settings import ClientSettings
from kvrelay.shared.rpc.settings import token
from kvrelay.shared.settings import setting, within


@dataclass(frozen=True, kw_only=True)
class StatusSettings(ClientSettings):
    admin_key: str | None = setting(
        None, "The front door's admin key. Without it, --api-key is shown.", parse=token, metavar="KEY", secret=True
    )
    watch: bool = setting(False, "Keep the view up to date until Ctrl-C.")
    interval: float = setting(1.0, "Seconds between the updates of --watch.", parse=within(0.1, 3600, float))
    json: bool = setting(False, "Print JSON, as /admin/status gives it: one line for each update.")
