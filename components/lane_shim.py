from . import lane_controls


class LaneControls(lane_controls.LaneControls):
    @property
    def outputs(self):
        return [self.backend, self.calibrated]

    def show(self, spec, calibrated=False):
        return {self.backend: spec.split(",")[0].split(":")[0], self.calibrated: calibrated}
