"""The processes of a run, whichever launcher started them.

Start at `World.join` in `world.py`. It picks this rank's device and threads (`hardware.py`), connects to the other
ranks (`rendezvous.py`), and starts a thread that ends the job if a rank is stuck or lost (`watchdog.py`). Other code
uses the `World` to sum, to gather, and to run work on the main process. With one process, none of that communicates.
"""
