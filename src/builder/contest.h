#pragma once

#include "builder/tuner.h"

namespace tempra::builder {

/// Times and checks one region's options on the device, until the tuner can decide it.
class Tuner::Contest {
 public:
  Contest(Tuner& tuner, Region& region)
      : tuner_(tuner), region_(region), rig_(tuner.bench_, region) {}

  void run();
  /// Times the winner, which was chosen some other way.
  void time_winner();

  /// Who can vouch for the option, the most independent first. Null stands for a joined region's
  /// parts.
  static std::vector<Option*> witnesses(Region& region, const Option& option);

 private:
  struct Entrant {
    std::unique_ptr<Rig::Trial> trial;
    std::optional<device::Timer> timer;
  };

  Rig::Trial& trial(Option& option);
  /// False if the option turns out not to work, or not to fit.
  bool start_timer(Option& option);
  void time_once(Option& option, double best);
  /// The few that may yet be the fastest, the fastest first.
  std::vector<Option*> finalists();
  void time_finalists();
  void check_rivals();
  /// Null if the option turns out not to work. With no option, the region's parts are run.
  const Tensor* sample(Option* option);
  void check(Option& option);

  Tuner& tuner_;
  Region& region_;
  Rig rig_;
  std::map<const Option*, Entrant> entrants_;
  std::map<Option*, Tensor> samples_;
};

}  // namespace tempra::builder
