#pragma once

#include <cstddef>
#include <filesystem>
#include <memory>
#include <span>
#include <string_view>

namespace tempra {

/// Where a symbolic link leads, whether or not a file is there yet. Any other path is as it was.
std::filesystem::path follow_links(std::filesystem::path path);

/// A whole file, mapped read-only.
class MappedFile {
 public:
  static std::shared_ptr<MappedFile> open(const std::filesystem::path& path);
  MappedFile(const MappedFile&) = delete;
  MappedFile& operator=(const MappedFile&) = delete;
  ~MappedFile();

  std::string_view bytes() const { return {data_, size_}; }
  /// Drops the pages within `part` from this process. Reading them again brings them back.
  void release(std::string_view part) const;

 private:
  MappedFile(char* data, size_t size) : data_(data), size_(size) {}
  char* data_;
  size_t size_;
};

/// Writes a temporary file, which `commit` moves into place. Until then, and after any failure, a
/// file already at the path stays whole. Its permissions and the symbolic links to it are kept. A
/// device or a pipe at the path is an error.
class AtomicFile {
 public:
  explicit AtomicFile(std::filesystem::path path);
  AtomicFile(const AtomicFile&) = delete;
  AtomicFile& operator=(const AtomicFile&) = delete;
  ~AtomicFile();

  void write(std::string_view bytes);
  /// `durable` also waits until the bytes are on the disk, which a cache can do without.
  void commit(bool durable = true);

 private:
  std::filesystem::path path_;
  std::filesystem::path target_;     ///< `path_` with its links followed.
  std::filesystem::path temporary_;  ///< Empty while the file has no name.
  int descriptor_ = -1;
};

/// Writes a file that can be made again, whole or not at all, and the folders that it needs.
void write_scratch_file(const std::filesystem::path& path, std::string_view bytes);

}  // namespace tempra
