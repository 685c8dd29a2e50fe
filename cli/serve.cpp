#include <fmt/core.h>
#include <unistd.h>

#include <atomic>
#include <cerrno>
#include <csignal>
#include <cstdlib>
#include <cstring>
#include <thread>

#include "commands.h"
#include "files.h"
#include "text.h"
#include "tuning.h"

namespace tempra::cli {
namespace {

namespace fs = std::filesystem;

std::atomic<bool> stopping = false;

/// A second signal ends the process at once.
void stop(int /*signal*/) {
  stopping = true;
  for (int each : {SIGTERM, SIGINT}) std::signal(each, SIG_DFL);
}

void log(const std::string& line) { fmt::print(stderr, "tempra: {}\n", printable(line)); }

class TemporaryFolder {
 public:
  TemporaryFolder() : path_(fs::temp_directory_path() / "tempra-XXXXXX") {
    if (mkdtemp(path_.data()) != nullptr) return;
    throw Error(ErrorCode::io, fmt::format("cannot make '{}': {}", path_, std::strerror(errno)));
  }
  TemporaryFolder(const TemporaryFolder&) = delete;
  ~TemporaryFolder() {
    std::error_code ignored;
    fs::remove_all(path_, ignored);
  }

  fs::path path() const { return path_; }

 private:
  std::string path_;
};

bool names_one_device(std::string device) {
  for (const SettingInfo& setting : settings()) {
    if (setting.name == "device" && device.empty()) device = setting.value;
  }
  return device.find(':') != device.npos;
}

/// On the best device, and then on each other of its kind. A plan is tuned once for all that it
/// suits.
std::vector<Engine> open_engines(Arguments arguments, BuildOptions options, const fs::path& file) {
  arguments.model = file;
  refuse_fixed_options(arguments);
  options.progress = [](const Progress&) { return !stopping; };
  std::vector<Engine> engines = {is_engine_file(file) ? load(file, options) : build(file, options)};
  if (names_one_device(options.device)) return engines;
  const Device first = engines[0].device();
  for (const DeviceInfo& info : devices()) {
    if (info.device.kind != first.kind || info.device == first) continue;
    const TemporaryFolder folder;
    const fs::path saved = folder.path() / file.filename().replace_extension(".tempra");
    engines.back().save(saved);
    options.device = info.device.id();
    try {
      engines.push_back(load(saved, options));
    } catch (const Error& error) {
      if (error.code() != ErrorCode::device) throw;
      log(fmt::format("going on without {}: {}", options.device, error.what()));
    }
  }
  return engines;
}

std::string read_token(const std::string& path) {
  const std::string text = read_file(path);
  const std::string token = text.substr(0, text.find_last_not_of(" \t\r\n") + 1);
  if (token.empty() || token != printable(token) || token.find_first_of(" %") != token.npos) {
    throw Error(ErrorCode::invalid_argument,
                fmt::format("--token-file: expected one word with no % in '{}'", path));
  }
  return token;
}

bool is_loopback(const std::string& host) {
  return host == "localhost" || host == "::1" || host.starts_with("127.");
}

}  // namespace

void serve_command(const Arguments& arguments) {
  using namespace std::chrono_literals;
  server::Options options = arguments.serving;
  options.models.assign(arguments.models.begin(), arguments.models.end());
  options.open = std::bind_front(open_engines, arguments, build_options(arguments));
  options.log = log;
  options.batch_delay =
      std::chrono::round<std::chrono::microseconds>(arguments.batch_delay_ms * 1ms);
  if (!arguments.token_file.empty()) options.token = read_token(arguments.token_file);
  if (!arguments.max_request.empty())
    options.max_request = size_of("--max-request", arguments.max_request);
  if (options.max_request == 0) throw UsageError("--max-request: expected a size above zero");
  if (options.token.empty() && !is_loopback(options.host))
    log("with no --token-file, all who reach this port can run, load and unload the models");

  for (int signal : {SIGTERM, SIGINT}) std::signal(signal, stop);
  server::Server server(options);
  try {
    server.load();
  } catch (const std::runtime_error&) {
    if (stopping) return;
    throw;
  }
  const bool bracketed = options.host.find(':') != options.host.npos;
  fmt::print("Serving at http://{}:{}\n", bracketed ? "[" + options.host + "]" : options.host,
             server.port());
  std::fflush(stdout);
  while (!stopping) std::this_thread::sleep_for(50ms);
  log("stopping once the accepted requests are answered");
  if (server.finish()) return;
  log("cutting off the clients that are still sending or reading");
  std::_Exit(0);
}

}  // namespace tempra::cli
