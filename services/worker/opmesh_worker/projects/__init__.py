"""Clients' files, variables and packages on a worker. Nothing here imports torch."""

from opmesh_worker.projects.projects import Project, Projects

__all__ = ["Project", "Projects"]
