"""Workers that are processes on the trainer's machine.

ProcessExecutor -> WorkerHandle <== channel, status file, parent watch ==> child.main
               `-> Launcher -> multiprocessing, or the ForkServer
"""
