"""`mxtune bench`: every collective over a ladder of sizes, and the links between hosts, in one launch."""
