"""Keeping results that are the same in every epoch, once for all processes of a host.

    CachedFunction --> Memo --Identity--> Table --> MemoryStore or FolderStore
    CachedDataset       |     of the      one function's entries
                        |     function
                        '--on a miss, and to check a hit--> DrawGuard --> the user's function

`api` is the entry point. A hit takes no lock, and nothing here runs a thread or a process.
"""
