"""Kubernetes: the pool's pods, objectives and rewrites, leader election, and who may read metrics."""

from picker.adapters.kube.cluster import Cluster
from picker.adapters.kube.discovery import Listener
from picker.adapters.kube.options import ClusterError, ClusterOptions

__all__ = ["Cluster", "ClusterError", "ClusterOptions", "Listener"]
