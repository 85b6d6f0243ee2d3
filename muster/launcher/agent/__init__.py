"""A deployment's hands on one node. They are plain processes, so that they and what they run outlive Ray.

watchdog -+- agent                 talks to the controller; holds nothing that a restart would lose
          +- reaper --- a rank     one reaper for each process, and all that it starts
          +- reaper --- a spare    which becomes that rank's successor
          +- reaper --- a front
"""
