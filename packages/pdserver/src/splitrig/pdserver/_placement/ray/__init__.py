"""Fleets across the nodes of a Ray cluster.

    driver (placement, nodes)  <->  relay  <-- Ray -->  actor  <->  agent (a Local and its Guardian)

Ray places the work and carries the messages. Only the relay imports it, in a process of its own,
because Ray ends a driver that loses its cluster. The agent is apart from its actor for a like
reason: a Ray worker kills its children when it ends, and a guardian must outlive that.
"""
