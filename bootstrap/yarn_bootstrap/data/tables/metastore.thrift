// The parts of the Hive metastore's interface that are used here. Other fields are passed over.

struct Column { 1: string name, 2: string type }
struct SerDe { 2: string serializationLib, 3: map<string, string> parameters }
struct Storage { 1: list<Column> cols, 2: string location, 3: string inputFormat, 7: SerDe serdeInfo }
struct Table { 7: Storage sd, 8: list<Column> partitionKeys, 9: map<string, string> parameters, 12: string tableType }
struct Partition { 1: list<string> values, 6: Storage sd }

struct Capabilities { 1: list<i32> values }
struct TableRequest { 1: string dbName, 2: string tblName, 3: Capabilities capabilities }
struct TableResult { 1: Table table }

exception Refusal { 1: string message }
exception Absent { 1: string message }

service Metastore {
    list<string> set_ugi(1: string user_name, 2: list<string> group_names) throws (1: Refusal refusal)
    Table get_table(1: string dbname, 2: string tbl_name) throws (1: Refusal refusal, 2: Absent absent)
    TableResult get_table_req(1: TableRequest req) throws (1: Refusal refusal, 2: Absent absent)
    list<string> get_partition_names(1: string db_name, 2: string tbl_name, 3: i16 max_parts)
        throws (1: Refusal first, 2: Refusal second)
    list<Partition> get_partitions_by_names(1: string db_name, 2: string tbl_name, 3: list<string> names)
        throws (1: Refusal refusal, 2: Absent absent, 3: Refusal third)
}
