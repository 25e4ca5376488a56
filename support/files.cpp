#include "support/files.h"

#include <fcntl.h>
#include <glob.h>
#include <llvm/ADT/ArrayRef.h>
#include <llvm/Support/ConvertUTF.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <climits>
#include <cstdio>
#include <cstdlib>
#include <random>
#include <system_error>
#include <tuple>
#include <utility>

#include "support/error.h"

namespace isobit {
namespace {

class Descriptor {
 public:
  Descriptor(const std::string& path, int flags)
      : number_(::open(path.c_str(), flags | O_CLOEXEC, 0666)) {}
  Descriptor(const Descriptor&) = delete;
  ~Descriptor() {
    if (is_open()) ::close(number_);
  }

  bool is_open() const { return number_ >= 0; }
  int number() const { return number_; }
  int release() { return std::exchange(number_, -1); }

 private:
  int number_;
};

std::string last_error() { return std::generic_category().message(errno); }

// These leave errno set on failure.
bool write_all(const Descriptor& file, std::string_view bytes) {
  while (!bytes.empty()) {
    const ssize_t written = ::write(file.number(), bytes.data(), bytes.size());
    if (written < 0 && errno != EINTR) return false;
    if (written > 0) bytes.remove_prefix(written);
  }
  return true;
}

// NFS reports a full disk as late as close().
bool write_all(const std::string& path, int flags, std::string_view bytes) {
  Descriptor file(path, O_WRONLY | flags);
  return file.is_open() && write_all(file, bytes) && ::close(file.release()) == 0;
}

[[noreturn]] void fail_to_write(const std::string& path, int error) {
  const bool bad_path = error == ENOENT || error == ENOTDIR || error == EISDIR;
  fail(bad_path ? ErrorKind::Argument : ErrorKind::Environment, "can't write {}: {}", path,
       std::generic_category().message(error));
}

bool is_same_file(int descriptor, const std::string& path) {
  struct stat opened{};
  struct stat named{};
  return ::fstat(descriptor, &opened) == 0 && ::stat(path.c_str(), &named) == 0 &&
         opened.st_ino == named.st_ino;
}

bool ends_in_mid_line(const std::string& path, int64_t size) {
  const Descriptor file(path, O_RDONLY);
  char last = 0;
  return ::pread(file.number(), &last, 1, size - 1) == 1 && last != '\n';
}

// With LF line ends, and without the byte-order marks that editors put first.
std::string plain_lines(std::string_view text) {
  constexpr std::string_view kByteOrderMark = "\xef\xbb\xbf";
  while (text.starts_with(kByteOrderMark)) text.remove_prefix(kByteOrderMark.size());
  std::string lines;
  for (size_t end = text.find('\r'); end != text.npos; end = text.find('\r')) {
    lines.append(text.substr(0, end));
    text.remove_prefix(end + 1);
    if (!text.starts_with('\n')) lines += '\n';
  }
  lines.append(text);
  return lines;
}

}  // namespace

int64_t size_of_file(const std::string& path) {
  struct stat status{};
  return ::stat(path.c_str(), &status) == 0 && S_ISREG(status.st_mode) ? status.st_size : 0;
}

std::string read_file(const std::string& path, int64_t max_bytes) {
  const Descriptor file(path, O_RDONLY);
  if (!file.is_open()) fail(ErrorKind::Argument, "can't read {}: {}", path, last_error());
  const auto check_size = [&](int64_t size) {
    if (size <= max_bytes) return;
    fail(ErrorKind::Argument, "{} is larger than the limit of {} bytes", path, max_bytes);
  };
  std::string bytes;
  if (struct stat status{}; ::fstat(file.number(), &status) == 0 && S_ISREG(status.st_mode)) {
    check_size(status.st_size);
    bytes.reserve(status.st_size);
  }
  std::array<char, 1 << 16> buffer;
  while (true) {
    const ssize_t count = ::read(file.number(), buffer.data(), buffer.size());
    if (count == 0) return bytes;
    if (count < 0 && errno == EINTR) continue;
    if (count < 0) fail(ErrorKind::Argument, "can't read {}: {}", path, last_error());
    bytes.append(buffer.data(), count);
    check_size(std::ssize(bytes));
  }
}

std::string decode_text(std::string_view bytes, std::string_view origin) {
  std::string saved(bytes);
  // Every format begins with an ASCII character, one half of which is zero in UTF-16.
  if (saved.starts_with('\0')) saved.insert(0, "\xfe\xff");
  const llvm::ArrayRef<char> units(saved.data(), saved.size());
  const bool is_utf16 = llvm::hasUTF16ByteOrderMark(units) || saved.find('\0') == 1;
  std::string text = is_utf16 ? "" : std::move(saved);
  if ((is_utf16 && !llvm::convertUTF16ToUTF8String(units, text)) || text.find('\0') != text.npos) {
    fail(ErrorKind::Argument, "{} is not UTF-8 or UTF-16 text; save it as UTF-8", origin);
  }
  return plain_lines(text);
}

std::string read_text_file(const std::string& path, int64_t max_bytes) {
  return decode_text(read_file(path, max_bytes), path);
}

void write_file(const std::string& path, std::string_view bytes) {
  struct stat old{};
  const bool exists = ::stat(path.c_str(), &old) == 0;
  if (exists && !S_ISREG(old.st_mode)) {
    if (!write_all(path, 0, bytes)) fail_to_write(path, errno);
    return;
  }
  std::array<char, PATH_MAX> resolved{};
  const std::string target = ::realpath(path.c_str(), resolved.data()) ? resolved.data() : path;
  // Processes in different containers share both folders and process ids.
  std::random_device random;
  const std::string draft = fmt::format("{}.{:08x}{:08x}.tmp", target, random(), random());
  const bool written = write_all(draft, O_CREAT | O_EXCL, bytes);
  if (written && exists) ::chmod(draft.c_str(), old.st_mode & 0777);
  if (written && std::rename(draft.c_str(), target.c_str()) == 0) return;
  const int error = errno;
  ::unlink(draft.c_str());
  fail_to_write(path, error);
}

void append_to_file(const std::string& path, std::string_view header, std::string_view bytes) {
  const FileLock lock(path + ".lock");
  const int64_t size = size_of_file(path);
  const std::string_view lead = size == 0 ? header : ends_in_mid_line(path, size) ? "\n" : "";
  const std::string added = std::string(lead).append(bytes);
  if (write_all(path, O_CREAT | O_APPEND, added)) return;
  const int error = errno;
  // Where the lock couldn't be had, more than this may have been added.
  if (const int64_t grown = size_of_file(path) - size; grown > 0 && grown < std::ssize(added)) {
    std::ignore = ::truncate(path.c_str(), size);
  }
  fail_to_write(path, error);
}

void append_line(const std::string& path, std::string_view line) {
  Descriptor file(path, O_WRONLY);
  const off_t start = file.is_open() ? ::lseek(file.number(), 0, SEEK_END) : -1;
  // A kill can cut any write short but that of one byte.
  const bool written = start >= 0 && write_all(file, fmt::format("#{}", line.substr(1))) &&
                       ::pwrite(file.number(), line.data(), 1, start) == 1 &&
                       write_all(file, "\n") && ::close(file.release()) == 0;
  if (!written) fail_to_write(path, errno);
}

std::vector<std::string> matching_files(const std::string& folder, std::string_view pattern) {
  std::string full;
  for (const char c : folder) {
    if (std::string_view("*?[\\").find(c) != std::string_view::npos) full += '\\';
    full += c;
  }
  full.append("/").append(pattern);
  glob_t found{};
  std::vector<std::string> paths;
  if (glob(full.c_str(), 0, nullptr, &found) == 0) {
    paths.assign(std::reverse_iterator(found.gl_pathv + found.gl_pathc),
                 std::reverse_iterator(found.gl_pathv));
  }
  globfree(&found);
  return paths;
}

void make_folder(const std::string& path, unsigned mode) {
  if (::mkdir(path.c_str(), mode) == 0 || errno != ENOENT) return;
  const size_t slash = path.find_last_of('/');
  if (slash == std::string::npos || slash == 0) return;
  make_folder(path.substr(0, slash), mode);
  ::mkdir(path.c_str(), mode);
}

FileLock::FileLock(std::string path) : path_(std::move(path)) {
  while (true) {
    Descriptor file(path_, O_RDWR | O_CREAT | O_NOFOLLOW);
    if (!file.is_open()) return;
    if (::flock(file.number(), LOCK_EX) != 0) {
      if (errno == EINTR) continue;
      return;
    }
    // The holder before us removes the file, and then a newcomer may lock a new one.
    if (is_same_file(file.number(), path_)) {
      descriptor_ = file.release();
      return;
    }
  }
}

FileLock::~FileLock() {
  if (descriptor_ < 0) return;
  ::unlink(path_.c_str());
  // Closing alone would leave the lock held by a child that was forked meanwhile.
  ::flock(descriptor_, LOCK_UN);
  ::close(descriptor_);
}

}  // namespace isobit
