"""Workers that are Ray actors.

RayCluster -> RayBackend -> RayExecutor -> ActorHandle --calls--> StokerWorker
                                                `------calls--> StokerNodeAgent, one on each node
"""
