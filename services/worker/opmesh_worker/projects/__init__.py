"""Clients' files, variables and packages on a worker. Nothing here imports torch."""

from opmesh_worker.projects.environments import hide_values
from opmesh_worker.projects.projects import Project, Projects

__all__ = ["Project", "Projects", "hide_values"]
