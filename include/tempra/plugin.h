/* The C ABI between Tempra and a device back end.
 *
 * A plugin is a shared library named libtempra-<kind>.so that exports tempra_plugin_entry. Structs
 * start with their size and only grow at the end. A function returns 0, or a status
 * whose message last_error gives on the same thread. Every call makes its own device current and
 * restores the caller's. A stream, with what is prepared for it, serves one thread at a time; all
 * else may be called from many threads at once. A function that is optional may be null, or lie
 * past the end of the table. docs/plugins.md is the guide.
 *
 * A region is a graph in the IR's binary form. Its inputs and its outputs are dense row-major
 * buffers that overlap only as `overwritable` allows, so a layout shows as a transpose at its edge.
 * An input named "constant" is a weight, which the kernel may repack. Its symbols are its own,
 * numbered from 0. Its first output is its main result; only a region that joins layers has more. A
 * kernel is launched unless all of its outputs are empty.
 */
#ifndef TEMPRA_PLUGIN_H
#define TEMPRA_PLUGIN_H

/* NOLINTBEGIN(modernize-*, readability-identifier-naming): this header is C. */
#include <stddef.h>
#include <stdint.h>

#include "tempra/operator.h"

#ifdef __cplusplus
extern "C" {
#endif

#define TEMPRA_PLUGIN_ABI_VERSION 1

/* What a function returns. The numbers are those of tempra::ErrorCode. */
enum {
  TEMPRA_OK = 0,
  TEMPRA_INVALID_ARGUMENT = 1,
  TEMPRA_UNSUPPORTED = 3,
  TEMPRA_DEVICE_FAILED = 6,
  TEMPRA_OUT_OF_MEMORY = 7
};

typedef struct tempra_device tempra_device;
typedef struct tempra_stream tempra_stream;
typedef struct tempra_event tempra_event;
typedef struct tempra_kernel tempra_kernel;
typedef struct tempra_prepared tempra_prepared;
typedef struct tempra_graph tempra_graph;

typedef struct tempra_bytes {
  const void* data;
  size_t size;
} tempra_bytes;

/* A place in device memory. On the host side of a copy, `handle` is an address. */
typedef struct tempra_buffer {
  void* handle;
  uint64_t offset;
} tempra_buffer;

enum {
  TEMPRA_REGION_TF32 = 1,    /* float32 products may round their operands to TF32. */
  TEMPRA_REGION_PORTABLE = 2 /* The code must run on every device of this one's family. */
};

/* Its bytes last until the call that is given them returns. */
typedef struct tempra_region {
  size_t struct_size;
  tempra_bytes graph;
  uint32_t flags;
  int32_t threads; /* The host threads that a launch will be given. */
} tempra_region;

/* A region as plain structs. Its values are numbered from 0, and its inputs come first. */
typedef struct tempra_node tempra_node;
struct tempra_node {
  size_t struct_size;
  const char* op; /* Such as "add" or "matmul". */
  const int32_t* inputs;
  size_t input_count;
  int32_t output;
  /* Null if the node lacks it. */
  const tempra_attribute* (*attribute)(const tempra_node* node, const char* name);
};

typedef struct tempra_outline {
  size_t struct_size;
  /* `data` is the elements of a "constant" node's result, on the host; else null. */
  const tempra_operand* const* values;
  size_t value_count;
  size_t input_count;
  const tempra_node* const* nodes; /* In an order in which they can run. */
  size_t node_count;
  const int32_t* outputs;
  size_t output_count;
  /* Whether two values' sizes along these axes are equal whatever the symbols are. */
  int (*same_size)(const struct tempra_outline* outline, int32_t a, size_t a_axis, int32_t b,
                   size_t b_axis);
} tempra_outline;

/* What Tempra offers a plugin, for the life of the process. */
typedef struct tempra_host {
  size_t struct_size;
  /* Levels: 0 error, 1 warning, 2 info, 3 debug. */
  void (*log)(int level, const char* message);
  /* A setting's current value, with numbers and sizes in decimal and booleans as 0 or 1; null for
   * an unknown name. The text lasts until this thread's next call. */
  const char* (*setting)(const char* name);
  /* Shows `emit` the region at these values of its symbols, or at the typical ones if null. */
  int (*read_region)(const tempra_region* region, const int64_t* symbols,
                     void (*emit)(void* user, const tempra_outline* outline), void* user);
} tempra_host;

enum {
  TEMPRA_DEVICE_HOST_MEMORY = 1, /* Its memory is the host's: no copy is ever needed. */
  TEMPRA_DEVICE_ADDRESSES = 2,   /* A handle is an address, so callers' tensors can be bound. */
  TEMPRA_DEVICE_SYNCHRONOUS = 4, /* Work is complete when the call that starts it returns. */
  /* An accelerator whose plans hold only for devices of the same name. */
  TEMPRA_DEVICE_FIXED_FUNCTION = 8,
  TEMPRA_DEVICE_MAPS_PINNED = 16 /* Kernels can use pinned host memory at its address. */
};

/* It comes zeroed, with its size set: write no more than that. Strings must never change. */
typedef struct tempra_device_info {
  size_t struct_size;
  const char* name;
  const char* vendor;
  const char* architecture;
  const char* libraries; /* Lines of "name version": what timings and compiled code depend on. */
  uint32_t flags;
  int32_t rank; /* The best device has the highest: 0 for a CPU, 100 for a GPU. */
  int32_t compute_units;
  int32_t numa_node;  /* -1 if unknown. */
  int32_t max_layers; /* The most layers that one region may join; 1 if it never joins any. */
  uint64_t alignment; /* Of allocations, and of every offset that Tempra chooses. */
  uint64_t memory_total;
  uint64_t pitch_alignment; /* Of the rows of an image; 0 if it has none. */
  const char* uuid;
  const char* pci_id;
  /* Names all the architectures that run code made under TEMPRA_REGION_PORTABLE; null if none. */
  const char* family;
} tempra_device_info;

/* A driver or library that the back end looks for. A field that does not apply is empty. */
typedef struct tempra_library {
  size_t struct_size;
  const char* name;
  const char* version;
  const char* path;
  const char* problem; /* Why it cannot be used, and how to mend that. */
} tempra_library;

enum {
  /* Right for any input but slow: what others are checked against, and the last resort. It is
   * timed only where the region has no other tactic. */
  TEMPRA_TACTIC_FALLBACK = 1,
  TEMPRA_TACTIC_CAPTURABLE = 2,
  TEMPRA_TACTIC_DETERMINISTIC = 4,
  /* It may be captured on any lane: it uses nothing of its stream's, such as a library's handle. */
  TEMPRA_TACTIC_ANY_LANE = 8,
  TEMPRA_TACTIC_TENSOR_CORES = 16, /* It may use them. */
  /* It multiplies the 8-bit operands of a quantized product as they are, not as floats. */
  TEMPRA_TACTIC_8_BIT = 32
};

typedef struct tempra_tactic {
  size_t struct_size;
  /* Stable across runs and releases. For joined layers, "family+first+second" says that it is made
   * from those tactics of the layers, in their order; Tempra times only the likeliest such. */
  const char* name;
  const char* source; /* "own", "generated", or a library's name. */
  uint32_t flags;
} tempra_tactic;

typedef struct tempra_packing {
  size_t struct_size;
  uint64_t size; /* Bytes, and not 0. */
  /* Kernels share one copy where they give the same name and size to the same weight, and read the
   * same others in the same order: their bytes must then be equal. Empty keeps a copy private. */
  const char* name;
  uint64_t reads; /* Bit i is set if the bytes also depend on constant input i. */
} tempra_packing;

enum { TEMPRA_COPY_TO_DEVICE, TEMPRA_COPY_TO_HOST, TEMPRA_COPY_ON_DEVICE };

typedef struct tempra_launch {
  size_t struct_size;
  /* A caller's tensor may be aligned to its element alone, unless the device's alignment is more
   * than 64: Tempra then copies one that is not aligned to 16 bytes. */
  const tempra_buffer* inputs;
  const tempra_buffer* outputs;
  tempra_buffer workspace;
  /* The kernel launched just before on this stream and lane, with no copy or wait between; else
   * null. */
  const tempra_kernel* previous;
  uint32_t tag; /* Not 0. What take_fault gives if this launch meets a bad index. */
} tempra_launch;

typedef struct tempra_plugin {
  size_t struct_size;
  uint32_t abi_version;
  const char* kind;
  const char* (*last_error)(void);

  /* Devices. device_count fails with the reason where there is none. Only open_device opens one,
   * and it stays open for the life of the process. */
  int (*device_count)(int32_t* count);
  int (*device_info)(int32_t index, tempra_device_info* info);
  int (*open_device)(int32_t index, tempra_device** device, uint64_t* memory_free);

  /* Memory. A copy is ordered on its stream; the host's side must live until it is complete. */
  int (*allocate)(tempra_device* device, uint64_t size, void** handle);
  void (*release)(tempra_device* device, void* handle);
  int (*copy)(tempra_stream* stream, tempra_buffer to, tempra_buffer from, uint64_t size, int kind);
  /* Pinned host memory, whose copies are fast and do not hold the caller up; all null where the
   * device has none. is_pinned gives 1 or 0, whoever allocated the memory. */
  int (*allocate_pinned)(tempra_device* device, uint64_t size, void** address);
  void (*release_pinned)(tempra_device* device, void* address);
  int (*is_pinned)(tempra_device* device, const void* address, uint64_t size);

  /* Streams and events. Where all devices are synchronous these are optional together, and a
   * stream is then its device's own pointer. `native` is null, or points to the caller's stream. */
  int (*create_stream)(tempra_device* device, void* const* native, int32_t threads,
                       tempra_stream** stream);
  void (*destroy_stream)(tempra_stream* stream);
  /* The tag of a completed launch that met a bad index, or 0. It clears the record. Optional. */
  uint32_t (*take_fault)(tempra_stream* stream);
  /* Marks the stream's present end in `*event`, which is created if it is null. */
  int (*record_event)(tempra_stream* stream, tempra_event** event);
  /* Waits for `event`. With `since`, it also gives the microseconds between the two. */
  int (*wait_event)(tempra_event* event, tempra_event* since, double* microseconds);
  /* Later work on `stream` comes after the mark that `event` holds now. The call may block. */
  int (*follow_event)(tempra_stream* stream, tempra_event* event);
  void (*destroy_event)(tempra_event* event);

  /* Building. A back end claims a region by listing tactics for it, likeliest first; listing is
   * cheap. Each tactic takes every size within the symbols' bounds. compile does the slow work and
   * emits all that load needs; it fails as `unsupported` for a tactic that turns out not to fit.
   * It is optional. */
  int (*list_tactics)(tempra_device* device, const tempra_region* region,
                      void (*emit)(void* user, const tempra_tactic* tactic), void* user);
  int (*compile)(tempra_device* device, const tempra_region* region, const char* tactic,
                 void (*emit)(void* user, tempra_bytes code), void* user);

  /* Running. None of these compiles or times anything. One kernel may stand in for all that have
   * its tactic and code, and whose regions differ from its own only in their typical sizes. */
  int (*load)(tempra_device* device, const tempra_region* region, const char* tactic,
              tempra_bytes code, tempra_kernel** kernel);
  void (*unload)(tempra_kernel* kernel);
  /* Emits how a constant input is repacked, or nothing where the kernel reads it as it is. This
   * and pack are optional together. */
  int (*packing)(const tempra_kernel* kernel, uint32_t input,
                 void (*emit)(void* user, const tempra_packing* packing), void* user);
  /* Repacks it on the host, for Tempra to upload and bind in its place. `from` has an entry for
   * each input: the weight's address for this one and for those that it reads. */
  int (*pack)(const tempra_kernel* kernel, uint32_t input, const void* const* from, void* to);
  /* An input of the same size that this output may be given the memory of, or -1. Optional. */
  int32_t (*overwritable)(const tempra_kernel* kernel, uint32_t output);
  /* Fixes the symbols' values. The workspace must not shrink as they grow, if that can be had. */
  int (*prepare)(const tempra_kernel* kernel, tempra_stream* stream, const int64_t* symbols,
                 tempra_prepared** prepared, uint64_t* workspace);
  void (*unprepare)(tempra_prepared* prepared);
  int (*launch)(tempra_prepared* prepared, const tempra_launch* launch);

  /* Capture; all null where the device has none. begin_capture fails as `unsupported` where this
   * stream cannot be captured now, as when its owner is capturing: launch directly then.
   *
   * A capture has `lanes` queues, which run side by side from the graph's start to its end and are
   * ordered only by events recorded within it. Work goes to lane 0 until select_lane says
   * otherwise. There is one lane unless a tactic has TEMPRA_TACTIC_ANY_LANE. */
  int (*begin_capture)(tempra_stream* stream, uint32_t lanes);
  void (*select_lane)(tempra_stream* stream, uint32_t lane);
  int (*end_capture)(tempra_stream* stream, tempra_graph** graph);
  int (*launch_graph)(tempra_graph* graph, tempra_stream* stream);
  void (*destroy_graph)(tempra_graph* graph);

  /* All the rest are optional, each by itself. */

  /* Calls `body` with the device current and the native stream, so that it can start work of its
   * own there. It fails as `unsupported` where the device has no such stream. */
  int (*lend_stream)(tempra_stream* stream, void (*body)(void* user, void* native), void* user);
  /* Within that body: what tempra_run_call::handle gives. `reserve` gives device memory that lasts
   * as long as the stream, or fails with a status. */
  int (*lend_handle)(tempra_stream* stream, const char* name,
                     int (*reserve)(void* user, uint64_t size, tempra_buffer* memory), void* user,
                     void** handle);
  /* Whether the owner of a caller's stream is capturing it. */
  int (*is_captured)(tempra_stream* stream);
  /* Opens a named range for profilers on this thread, or with null closes the last one. */
  void (*mark_range)(tempra_stream* stream, const char* name);
  /* Says where the stream's arena now lies, for a device that can keep it in a cache. */
  int (*note_arena)(tempra_stream* stream, tempra_buffer arena, uint64_t size);

  /* Emits each driver and library, whether or not there is a device. */
  void (*list_libraries)(void (*emit)(void* user, const tempra_library* library), void* user);
  /* The index of the device that the calling thread has made current, or -1. */
  int32_t (*current_device)(void);
  /* What is free now, without opening the device. */
  int (*memory_free)(int32_t index, uint64_t* bytes);
  /* Applies the settings to an open device, and emits those that it can read back. It is called
   * as the device opens, and again after settings have changed. */
  int (*configure)(tempra_device* device,
                   void (*emit)(void* user, const char* name, uint64_t value), void* user);
  /* As allocate, for memory that migrates between the host and the device on demand. Its first
   * `prefetch` bytes start on the device. */
  int (*allocate_managed)(tempra_device* device, uint64_t size, uint64_t prefetch, void** handle);
  /* A copy to the stream's device from another of this plugin's. It fails as `unsupported` where
   * the two have no direct path. */
  int (*copy_peer)(tempra_stream* stream, tempra_buffer to, tempra_device* source,
                   tempra_buffer from, uint64_t size);
} tempra_plugin;

__attribute__((visibility("default"))) const tempra_plugin* tempra_plugin_entry(
    const tempra_host* host);

#ifdef __cplusplus
}
#endif
/* NOLINTEND(modernize-*, readability-identifier-naming) */

#endif
