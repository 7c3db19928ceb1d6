"""Results that are kept to be given again: recent ones in memory, and clips on disk.

An entry is the finished result of one load, with its repairs. Its key holds everything that decides
that result: the source's identity, the request and the options. On disk it also holds our own code
and the decoders' versions. The source is opened each time, under the caller's limits, to learn its
identity. So a hit equals a fresh load, no entry ever needs to be invalidated, and one that is out
of date is simply never asked for again.

Many processes share the folder, and any of them may be killed. An entry is therefore written under
another name and then renamed, and a checksum catches a torn one. While one process makes an entry,
the others that want it wait on a file lock, which ends with its holder. Any trouble with the folder
costs a miss and one warning, and never a record. A clip that goes there is not held in memory too,
since the system's page cache does that.

``lookup`` has the flow for each kind of media, and ``keys`` the rules. ``memory`` decides what a
process holds, and ``copies`` makes what it holds and hands out. ``disk`` reads and stores a clip,
``entry`` is its file format, and ``folder`` has the locks and the making of room.
"""
