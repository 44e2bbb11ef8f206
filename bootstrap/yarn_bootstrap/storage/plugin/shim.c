// The C side of TensorFlow's file system plugin for hdfs://. It passes each call on to Python (bridge.py), except
// for reads that fall inside the block that Python gave last: TFRecordReader makes two tiny reads for each record.
//
// It includes no header of TensorFlow's or Python's and links to neither, so one build serves all their versions.
// The tables below follow ABI 0 of tensorflow/c/experimental/filesystem/filesystem_interface.h.

#define _GNU_SOURCE
#include <pthread.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#define EXPORT __attribute__((visibility("default")))

typedef struct Status Status;
typedef struct { void *plugin; } Object;  // a file system or an open file
typedef struct { int64_t length, mtime_ns; bool is_directory; } Statistics;
typedef void (*Function)(void);
typedef struct { int abi, api; size_t size; Function *functions; } Table;
typedef struct { char *scheme; Table filesystem, reading, writing, memory_region; } Scheme;
typedef struct { size_t count; Scheme *schemes; void *(*allocate)(size_t); void (*release)(void *); } PluginInfo;

enum { OK = 0, CANCELLED = 1, OUT_OF_RANGE = 11 };

// One request and its answer. bridge.py declares the same fields.
typedef struct {
  const char *operation, *path, *target;
  int64_t handle, offset, size, mtime_ns;
  char *data;
  int is_directory, code;
  char message[2048];
} Call;

typedef struct {
  int64_t handle;
  pthread_mutex_t lock;
  const char *block;  // Python's memory, which stays until the next "lend" for this file
  uint64_t start, end;
} Reader;

static void (*serve)(Call *);
static void (*set_status)(Status *, int, const char *);
static int (*python_is_up)(void);

// The gate. A thread that asks for the GIL while Python shuts down never returns, and TensorFlow would wait for it.
static atomic_int inside;
static atomic_bool closed;
static pthread_t closer;

static bool ask(Call *call, Status *status) {
  call->code = CANCELLED;  // until Python answers
  inside++;
  if (!closed || (pthread_equal(pthread_self(), closer) && python_is_up())) {
    serve(call);
  } else {
    strcpy(call->message, "hdfs:// is closed, because Python is exiting");
  }
  inside--;
  if (status) set_status(status, call->code, call->message);
  return call->code == OK;
}

static void *allocate(size_t size) {
  void *memory = calloc(1, size ? size : 1);
  if (!memory) abort();
  return memory;
}

// Reading

static void open_reader(const Object *fs, const char *path, Object *file, Status *status) {
  Call call = {"open_reader", path};
  if (!ask(&call, status)) return;
  Reader *reader = file->plugin = allocate(sizeof(Reader));
  reader->handle = call.handle;
  pthread_mutex_init(&reader->lock, NULL);
}

static void release_reader(Object *file) {
  Reader *reader = file->plugin;
  ask(&(Call){"release", .handle = reader->handle}, NULL);
  pthread_mutex_destroy(&reader->lock);
  free(reader);
}

static int64_t read_by_blocks(Reader *reader, uint64_t offset, size_t size, char *into, Status *status) {
  size_t done = 0;
  while (done < size) {
    uint64_t at = offset + done;
    if (at < reader->start || at >= reader->end) {
      reader->start = reader->end = 0;
      Call call = {"lend", .handle = reader->handle, .offset = at, .size = size - done};
      if (!ask(&call, status)) return -1;
      if (call.size == 0) break;
      reader->block = call.data;
      reader->start = at;
      reader->end = at + call.size;
    }
    size_t part = reader->end - at < size - done ? reader->end - at : size - done;
    memcpy(into + done, reader->block + (at - reader->start), part);
    done += part;
  }
  return done;
}

static int64_t read_file(const Object *file, uint64_t offset, size_t size, char *into, Status *status) {
  Reader *reader = file->plugin;
  int64_t done;
  if (pthread_mutex_trylock(&reader->lock) == 0) {
    done = read_by_blocks(reader, offset, size, into, status);
    pthread_mutex_unlock(&reader->lock);
  } else {  // Never wait here: this thread may hold the GIL that the lock's holder needs.
    Call call = {"read_into", .handle = reader->handle, .offset = offset, .size = size, .data = into};
    done = ask(&call, status) ? call.size : -1;
  }
  if (done < 0) return 0;  // TensorFlow takes the result for a length even on failure
  if ((size_t)done < size) set_status(status, OUT_OF_RANGE, "Read fewer bytes than requested");
  return done;
}

// Writing

static void open_with(const char *operation, const char *path, Object *file, Status *status) {
  Call call = {operation, path};
  if (ask(&call, status)) file->plugin = (void *)(intptr_t)call.handle;
}

static void open_writer(const Object *fs, const char *path, Object *file, Status *status) {
  open_with("open_writer", path, file, status);
}

static void open_appender(const Object *fs, const char *path, Object *file, Status *status) {
  open_with("open_appender", path, file, status);
}

static void release_writer(Object *file) { ask(&(Call){"release", .handle = (intptr_t)file->plugin}, NULL); }

static void write_file(const Object *file, const char *data, size_t size, Status *status) {
  ask(&(Call){"write", .handle = (intptr_t)file->plugin, .size = size, .data = (char *)data}, status);
}

static int64_t tell(const Object *file, Status *status) {
  Call call = {"tell", .handle = (intptr_t)file->plugin};
  return ask(&call, status) ? call.offset : -1;
}

static void flush(const Object *file, Status *status) {
  ask(&(Call){"flush", .handle = (intptr_t)file->plugin}, status);
}

// Paths

#define ON_PATH(name) \
  static void name(const Object *fs, const char *path, Status *status) { ask(&(Call){#name, path}, status); }
ON_PATH(create_dir)
ON_PATH(create_dirs)
ON_PATH(delete_file)
ON_PATH(delete_dir)

static void delete_tree(const Object *fs, const char *path, uint64_t *files_left, uint64_t *dirs_left, Status *status) {
  *files_left = 0;
  *dirs_left = !ask(&(Call){"delete_tree", path}, status);
}

static void rename_file(const Object *fs, const char *path, const char *target, Status *status) {
  ask(&(Call){"rename", path, target}, status);
}

static void path_exists(const Object *fs, const char *path, Status *status) { ask(&(Call){"stat", path}, status); }

static void stat_path(const Object *fs, const char *path, Statistics *statistics, Status *status) {
  Call call = {"stat", path};
  if (ask(&call, status)) *statistics = (Statistics){call.size, call.mtime_ns, call.is_directory};
}

// Python answers with `size` strings, end to end in memory from malloc.
static int list(const char *operation, const char *path, char ***entries, Status *status) {
  Call call = {operation, path};
  if (!ask(&call, status)) return -1;
  *entries = allocate(call.size * sizeof(char *));
  const char *next = call.data;
  for (int64_t i = 0; i < call.size; i++, next += strlen(next) + 1) {
    (*entries)[i] = strcpy(allocate(strlen(next) + 1), next);
  }
  free(call.data);
  return call.size;
}

static int children(const Object *fs, const char *path, char ***entries, Status *status) {
  return list("children", path, entries, status);
}

static int matches(const Object *fs, const char *pattern, char ***entries, Status *status) {
  return list("matches", pattern, entries, status);
}

static char *keep_uri(const Object *fs, const char *uri) { return strcpy(allocate(strlen(uri) + 1), uri); }

static void init(Object *fs, Status *status) { set_status(status, OK, ""); }

static void cleanup(Object *fs) {}

// Registration. TensorFlow builds each function that is left out from the others.

#define F (Function)
static const Function FILESYSTEM[27] = {
    [0] = F init,          [1] = F cleanup,      [2] = F open_reader,  [3] = F open_writer, [4] = F open_appender,
    [6] = F create_dir,    [7] = F create_dirs,  [8] = F delete_file,  [9] = F delete_dir,  [10] = F delete_tree,
    [11] = F rename_file,  [13] = F path_exists, [15] = F stat_path,   [18] = F keep_uri,   [19] = F children,
    [20] = F matches,
};
static const Function READING[] = {F release_reader, F read_file};
static const Function WRITING[] = {F release_writer, F write_file, F tell, F flush, F flush, F flush};  // sync, close

#define TABLE(functions) \
  (Table) { .size = sizeof(functions), memcpy(allocate(sizeof(functions)), functions, sizeof(functions)) }

EXPORT void TF_InitPlugin(PluginInfo *info) {
  const char *names[] = {"hdfs", "viewfs"};
  *info = (PluginInfo){2, allocate(2 * sizeof(Scheme)), allocate, free};
  for (int i = 0; i < 2; i++) {
    info->schemes[i] = (Scheme){keep_uri(NULL, names[i]), TABLE(FILESYSTEM), TABLE(READING), TABLE(WRITING)};
  }
}

EXPORT void connect_python(void *serve_, void *set_status_, void *python_is_up_) {
  serve = serve_;
  set_status = set_status_;
  python_is_up = python_is_up_;
}

// From now on only the calling thread may enter Python. Returns how many others are still in there.
EXPORT int close_gate(void) {
  closer = pthread_self();
  closed = true;
  return inside;
}

// For a forked child, which has none of its parent's threads.
EXPORT void reset_gate(void) {
  inside = 0;
  closed = false;
}
