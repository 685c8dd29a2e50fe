#pragma once

#include <filesystem>
#include <map>
#include <string>
#include <vector>

#include "plan/plan.h"

namespace tempra::builder {

/// Times that earlier builds measured, in a JSON file that builds may share.
class TimingCache {
 public:
  struct Record {
    plan::Candidate result;
    bool checked = false;
  };
  struct Entry {
    std::string summary;
    /// The tactic that won in the whole graph, though not alone; or empty.
    std::string preferred;
    std::vector<Record> records;
  };
  /// What times depend on, beside the region.
  struct Setup {
    plan::Fingerprint device;
    uint32_t flags = 0;
    int threads = 0;
  };

  /// With an empty path nothing is read or written.
  TimingCache(std::filesystem::path path, Setup setup);

  /// `region` is its binary form.
  const Entry* find(const std::string& region) const;
  /// Records of other tactics are kept.
  void put(const std::string& region, Entry entry);
  /// Merges what is new into the file as it is now. A failure is only a warning.
  void save();

 private:
  std::filesystem::path path_;
  Setup setup_;
  std::map<std::string, Entry> entries_;  // By the region's digest.
  std::set<std::string> changed_;
};

}  // namespace tempra::builder
