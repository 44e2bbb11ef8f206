"""YARN as the supervisor's source of containers."""

import skein

from yarn_bootstrap.protocol.messages import ROLES, Container
from yarn_bootstrap.protocol.skein_app import Application, role_of
from yarn_bootstrap.protocol.status import Status
from yarn_bootstrap.ui import terminal

_STATES = {"WAITING": "requested", "REQUESTED": "requested", "RUNNING": "running"}
_FINAL_STATUS = {"succeeded": "SUCCEEDED", "failed": "FAILED", "stopped": "KILLED"}


class SkeinContainers:
    """Asks YARN for containers. Skein fixes a service's memory, so each size is a service of its own."""

    def __init__(self, application: Application) -> None:
        self._application = application
        self.spec = application.get_specification()
        services = self.spec.services
        by_memory = sorted(services, key=lambda name: services[name].resources.memory)
        self._services = {role: [name for name in by_memory if role_of(name) == role] for role in ROLES}
        self.sizes = {role: [services[n].resources.memory for n in names] for role, names in self._services.items()}
        self.counts = {role: sum(services[n].instances for n in names) for role, names in self._services.items()}

    def list(self) -> list[Container]:
        names = [name for role in ROLES for name in self._services[role]]
        return [
            Container(
                id=found.id,
                role=role_of(found.service_name),
                state=_STATES.get(str(found.state), "ended"),
                host=found.yarn_node_http_address.rpartition(":")[0],
                size=self._services[role_of(found.service_name)].index(found.service_name),
                message=found.exit_message,
                node=found.yarn_node_http_address,
            )
            for found in self._application.get_containers(names, skein.model.ContainerState.values())
        ]

    def add(self, role: str, size: int) -> None:
        self._application.add_container(self._services[role][size])

    def remove(self, container: str) -> None:
        self._application.kill_container(container)


def end_application(app: Application, status: Status) -> None:
    """The first cause comes first in YARN's diagnostics."""
    lines = [status["error"], terminal.summary(status), *(f"  note: {note}" for note in status["notes"])]
    app.shutdown(_FINAL_STATUS[status["state"]], "\n".join(filter(None, lines)))
