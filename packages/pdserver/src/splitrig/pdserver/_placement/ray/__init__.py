"""Fleets across the nodes of a Ray cluster.

    driver (placement, cluster, nodes)  ->  relay  -- Ray's calls ->  actor (an agent)

Ray places the work, calls each node's agent, and brings back its results and errors. Three things
stay ours, because Ray alone would leave something on a node or lose the run's record:

- The relay. Ray ends a driver that loses its cluster, so the process that imports Ray is a child.
- A guardian on each node. When an actor or its raylet is killed, Ray ends at most the actor's own
  children, and removes no lease, scratch folder or shared memory.
- The heartbeat. Ray takes minutes to give up a node that is cut off, and never gives up a driver
  that hangs. So the driver keeps asking each agent for news, and each gives up a silent other.
"""
