"""HDFS through pyarrow, libhdfs and Hadoop's own Java client, in place of hdfs-native."""
