"""Stand-ins for bad records: ``SafeDataset``, ``safe_map``, ``ChatDataset`` and ``run --skip``.

In training, one record is as good as another. Anywhere else, a stand-in's answer would be scored or
saved under the wrong record. Only the process that runs a loop can see which it is, and by then a
worker has long made the batch. So the work is split:

1. Whoever loads a record finds a stand-in for a bad one (``guard``), and claims it on the batch
   that is being made (``claims``). What it would log waits there too (``notes``).
2. The batch leaves its worker in a parcel with those claims and notes (``fetching``).
3. As the loop asks for the batch (``passes``), the rule is applied (``evidence``). The loop gets
   the batch, or the bad record's own error.

A good batch has no parcel. ``hooks`` puts steps 2 and 3 into torch's DataLoader.
"""
