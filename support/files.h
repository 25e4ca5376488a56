// Reading files as people save them, and writing files that are never seen half done.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace isobit {

// UTF-8 with LF line ends and no byte-order mark, from UTF-8 or UTF-16 with any line ends.
// Throws ErrorKind::Argument, naming `origin`, if the bytes are not text.
std::string decode_text(std::string_view bytes, std::string_view origin);

// 0 if it is missing, or is a pipe or a device.
int64_t size_of_file(const std::string& path);

// A file or a pipe. Throws ErrorKind::Argument if it can't be read or holds more than `max_bytes`.
std::string read_file(const std::string& path, int64_t max_bytes);

// A user's file, through decode_text().
std::string read_text_file(const std::string& path, int64_t max_bytes);

// Readers see the old file or the new one, whenever the process is killed. A link is followed, and
// a pipe or a device is written in place. Throws ErrorKind::Argument if the path can't name a file,
// and ErrorKind::Environment if the disk refuses.
void write_file(const std::string& path, std::string_view bytes);

// Adds to a file, on a line of their own, all the bytes or none. A new or empty file gets `header`
// first. Throws as write_file() does.
void append_to_file(const std::string& path, std::string_view header, std::string_view bytes);

// Adds a line to a file that ends with one. Until it is whole, the line starts with a `#`, so that
// readers can pass over one that is being written or whose writer was killed. The caller holds the
// file's lock. Throws as write_file() does.
void append_line(const std::string& path, std::string_view line);

// The files that match a shell pattern, in descending order, so that the newest version is first.
std::vector<std::string> matching_files(const std::string& folder, std::string_view pattern);

// Makes a folder and its parents if it can. If it can't, a write there gives the error.
void make_folder(const std::string& path, unsigned mode = 0777);

// Waits until no other thread or process holds the lock named `path`. A holder that dies lets go.
// Where the file can't be made or locked, nothing is held: locks only save work and lost updates.
class FileLock {
 public:
  explicit FileLock(std::string path);
  FileLock(const FileLock&) = delete;
  ~FileLock();

 private:
  std::string path_;
  int descriptor_ = -1;
};

}  // namespace isobit
