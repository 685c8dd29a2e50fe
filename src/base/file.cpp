#include "base/file.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cerrno>
#include <system_error>
#include <utility>

#include "base/error.h"

namespace tempra {
namespace {

[[noreturn]] void fail_io(std::string_view action, const std::filesystem::path& path, int cause) {
  fail(ErrorCode::io, "cannot {} {}: {}", action, quote(path.string()),
       std::generic_category().message(cause));
}

constexpr const char* kDescriptors = "/proc/self/fd";

std::filesystem::path name_beside(const std::filesystem::path& path) {
  static std::atomic<unsigned> counter;
  return path.parent_path() / fmt::format(".tempra-{}-{}.part", getpid(), counter++);
}

}  // namespace

std::filesystem::path follow_links(std::filesystem::path path) {
  constexpr int kMostLinks = 40;
  std::error_code none;
  for (int i = 0; i < kMostLinks; ++i) {
    std::filesystem::path next = std::filesystem::read_symlink(path, none);
    if (none) break;
    path = path.parent_path() / next;
  }
  return path;
}

std::shared_ptr<MappedFile> MappedFile::open(const std::filesystem::path& path) {
  // O_NONBLOCK: opening a named pipe would otherwise wait for a writer.
  int descriptor = ::open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK);
  if (descriptor < 0) fail_io("read", path, errno);
  struct stat status {};
  int cause = fstat(descriptor, &status) == 0 ? 0 : errno;
  if (cause == 0 && S_ISDIR(status.st_mode)) cause = EISDIR;
  if (cause == 0 && !S_ISREG(status.st_mode)) {
    close(descriptor);
    fail(ErrorCode::io, "cannot read {}: it is not a regular file", quote(path.string()));
  }
  auto size = static_cast<size_t>(status.st_size);
  void* data = nullptr;
  if (cause == 0 && size > 0) {
    data = mmap(nullptr, size, PROT_READ, MAP_PRIVATE, descriptor, 0);
    if (data == MAP_FAILED) cause = errno;
  }
  close(descriptor);
  if (cause != 0) fail_io("read", path, cause);
  return std::shared_ptr<MappedFile>(new MappedFile(static_cast<char*>(data), size));
}

MappedFile::~MappedFile() {
  if (data_ != nullptr) munmap(data_, size_);
}

void MappedFile::release(std::string_view part) const {
  if (part.data() < data_ || part.data() + part.size() > data_ + size_) return;
  auto page = static_cast<size_t>(sysconf(_SC_PAGESIZE));
  auto offset = static_cast<size_t>(part.data() - data_);
  size_t begin = (offset + page - 1) / page * page;
  size_t end = (offset + part.size()) / page * page;
  if (begin < end) madvise(data_ + begin, end - begin, MADV_DONTNEED);
}

AtomicFile::AtomicFile(std::filesystem::path path)
    : path_(std::move(path)), target_(follow_links(path_)) {
  struct stat old {};
  bool replaces = stat(path_.c_str(), &old) == 0;
  if (!replaces && errno != ENOENT) fail_io("write", path_, errno);
  if (replaces) {
    if (S_ISDIR(old.st_mode)) fail_io("write", path_, EISDIR);
    if (!S_ISREG(old.st_mode)) {
      fail(ErrorCode::io, "cannot write {}: it is not a regular file", quote(path_.string()));
    }
  }
  // A file with no name leaves nothing behind if the process is killed. Not every file system has
  // them, and they get a name through /proc.
  mode_t mode = replaces ? old.st_mode & 0777 : 0666;
  if (access(kDescriptors, X_OK) == 0) {
    const std::filesystem::path folder = target_.has_parent_path() ? target_.parent_path() : ".";
    descriptor_ = ::open(folder.c_str(), O_WRONLY | O_TMPFILE | O_CLOEXEC, mode);
  }
  while (descriptor_ < 0) {
    temporary_ = name_beside(target_);
    descriptor_ = ::open(temporary_.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, mode);
    if (descriptor_ < 0 && errno != EEXIST) fail_io("write", path_, errno);
  }
  if (replaces) fchmod(descriptor_, mode);  // Undoes the umask, where the file system has modes.
}

AtomicFile::~AtomicFile() {
  if (descriptor_ >= 0) close(descriptor_);
  if (!temporary_.empty()) unlink(temporary_.c_str());
}

void AtomicFile::write(std::string_view bytes) {
  while (!bytes.empty()) {
    // The system caches a file in blocks as large as its writes, and maps a block whole. Large ones
    // would bring all of an embedding table into a process that reads a few rows.
    constexpr size_t kMostAtOnce = size_t{256} << 10;
    ssize_t written = ::write(descriptor_, bytes.data(), std::min(bytes.size(), kMostAtOnce));
    if (written < 0 && errno != EINTR) fail_io("write", path_, errno);
    if (written > 0) bytes.remove_prefix(static_cast<size_t>(written));
  }
}

void AtomicFile::commit(bool durable) {
  if (durable && fsync(descriptor_) != 0) fail_io("write", path_, errno);
  const std::string unnamed = fmt::format("{}/{}", kDescriptors, descriptor_);
  while (temporary_.empty()) {
    std::filesystem::path name = name_beside(target_);
    if (linkat(AT_FDCWD, unnamed.c_str(), AT_FDCWD, name.c_str(), AT_SYMLINK_FOLLOW) == 0) {
      temporary_ = std::move(name);
    } else if (errno != EEXIST) {
      fail_io("write", path_, errno);
    }
  }
  if (close(std::exchange(descriptor_, -1)) != 0 ||
      rename(temporary_.c_str(), target_.c_str()) != 0) {
    fail_io("write", path_, errno);
  }
  temporary_.clear();
}

void write_scratch_file(const std::filesystem::path& path, std::string_view bytes) {
  std::error_code ignored;  // Writing the file reports it.
  std::filesystem::create_directories(path.parent_path(), ignored);
  AtomicFile file(path);
  file.write(bytes);
  file.commit(false);
}

}  // namespace tempra
